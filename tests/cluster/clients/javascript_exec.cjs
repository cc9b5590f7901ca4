// `node javascript_exec.cjs POD COMMAND...` runs a command with the official JavaScript client.
// Exits with the code that the library reports, or 200 when it reports none.
const { Writable } = require("node:stream");
const { Exec, KubeConfig } = require("@kubernetes/client-node");

const NO_EXIT_CODE = 200;

// The library ends the streams that it is given, and it cannot end the process's own.
const forward = (sink) =>
  new Writable({
    write(chunk, _encoding, done) {
      sink.write(chunk);
      done();
    },
  });

function report(status) {
  const cause = status.details?.causes?.find(({ reason }) => reason === "ExitCode");
  process.exitCode = status.status === "Success" ? 0 : Number(cause?.message ?? NO_EXIT_CODE);
}

const [pod, ...command] = process.argv.slice(2);
const config = new KubeConfig();
config.loadFromDefault();
process.exitCode = NO_EXIT_CODE;
const [stdout, stderr] = [process.stdout, process.stderr].map(forward);
new Exec(config).exec("default", pod, "main", command, stdout, stderr, null, false, report);
