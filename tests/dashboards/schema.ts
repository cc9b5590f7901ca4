// Grafana's own types, put together so that each panel's options are checked against its plugin's.
import type * as grafana from "@grafana/schema";
import type * as stat from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as table from "@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen";
import type * as graph from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

// JSON holds the values of string enums, which TypeScript would not take for their members.
type Plain<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Plain<T[K]> } : T;

// The package has no type for a Prometheus query, so the fields after DataQuery are our own reading.
interface Target extends grafana.DataQuery {
  datasource: grafana.DataSourceRef;
  expr: string;
  editorMode: "code";
  range: boolean;
  instant?: boolean;
  format?: "table";
  legendFormat?: string;
}

type PanelOf<Type, Options, Custom> = Omit<grafana.Panel, "type" | "options" | "targets" | "fieldConfig"> & {
  type: Type;
  options: Options;
  targets: Target[];
  fieldConfig: Omit<grafana.FieldConfigSource, "defaults"> & {
    defaults: Omit<grafana.FieldConfig, "custom"> & { custom?: Custom };
  };
};

type Panel =
  | PanelOf<"stat", stat.Options, never>
  | PanelOf<"table", table.Options, table.FieldConfig>
  | PanelOf<"timeseries", graph.Options, graph.FieldConfig>;

type Row = Omit<grafana.RowPanel, "panels"> & { panels: Panel[] };

export type Dashboard = Plain<Omit<grafana.Dashboard, "panels"> & { panels: (Panel | Row)[] }>;
