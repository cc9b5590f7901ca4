static_resources:
  listeners:
    - address: {socket_address: {address: 127.0.0.1, port_value: @port}}
      per_connection_buffer_limit_bytes: 1048576
      filter_chains:
        - transport_socket:
            name: tls
            typed_config:
              "@@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
              require_client_certificate: true
              disable_stateless_session_resumption: true
              common_tls_context:
                tls_params: {tls_minimum_protocol_version: TLSv1_3, ecdh_curves: [X25519]}
                tls_certificates:
                  - certificate_chain: {filename: "@pki/kubelet.crt"}
                    private_key: {filename: "@pki/kubelet.key"}
                validation_context: {trusted_ca: {filename: "@pki/ca.crt"}}
          filters:
            - name: http
              typed_config:
                "@@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: kubelet
                generate_request_id: false
                stream_idle_timeout: 0s
                upgrade_configs: [{upgrade_type: SPDY/3.1}, {upgrade_type: websocket}]
                route_config:
                  virtual_hosts:
                    - name: kubelet
                      domains: ["*"]
                      routes: [{match: {prefix: /}, route: {cluster: kubelet, timeout: 0s}}]
                http_filters:
                  - name: router
                    typed_config:
                      "@@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                      dynamic_stats: false
  clusters:
    - name: kubelet
      per_connection_buffer_limit_bytes: 1048576
      circuit_breakers:
        thresholds: [{max_connections: 100000, max_pending_requests: 100000, max_requests: 100000}]
      load_assignment:
        cluster_name: kubelet
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: @upstream_port}}}
      transport_socket:
        name: tls
        typed_config:
          "@@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          max_session_keys: 16
          common_tls_context:
            tls_params: {tls_minimum_protocol_version: TLSv1_3, tls_maximum_protocol_version: TLSv1_3, ecdh_curves: [X25519]}
            tls_certificates:
              - certificate_chain: {filename: "@pki/client.crt"}
                private_key: {filename: "@pki/client.key"}
            validation_context: {trusted_ca: {filename: "@pki/ca.crt"}}
