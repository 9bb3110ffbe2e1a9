// Runs @langchain/langgraph-ui in the project's folder, and lists the files that it reads.
// The one argument is the job, as JSON. The result goes into `job.output`.

import { createHash } from "node:crypto";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";
import { pathToFileURL } from "node:url";

const MANIFESTS = [
  "package.json",
  "package-lock.json",
  "pnpm-lock.yaml",
  "yarn.lock",
  "bun.lock",
  "tsconfig.json",
  "jsconfig.json",
];

const job = JSON.parse(process.argv[2]);
const require = createRequire(path.join(job.bundler, "package.json"));
const entryPoints = job.namespaces.map((namespace) => namespace.path);

// The bundler does not tell what it has read, so its esbuild follows the imports beforehand.
async function modules() {
  try {
    const { metafile } = await require("esbuild").build({
      entryPoints,
      bundle: true,
      packages: "external",
      external: job.shared,
      metafile: true,
      write: false,
      outdir: job.output,
      entryNames: "[name]-[hash]",
      logLevel: "silent",
    });
    return Object.keys(metafile.inputs).filter(existsSync);
  } catch {
    return null; // the bundler reports the mistake
  }
}

function manifestsAbove(file) {
  const folder = path.posix.dirname(file);
  const own = MANIFESTS.map((name) => path.posix.join(folder, name)).filter(existsSync);
  return folder === file ? own : [...own, ...manifestsAbove(folder)];
}

function hashes(files) {
  const hash = (file) => createHash("sha256").update(readFileSync(file)).digest("hex");
  return Object.fromEntries([...new Set(files)].map((file) => [file, hash(file)]));
}

try {
  // Hashed first, so that a file which is saved during the build counts as changed.
  const imported = await modules();
  const files = imported ?? entryPoints;
  const sources = { modules: hashes(files), manifests: hashes(files.flatMap(manifestsAbove)) };
  const { build } = await import(pathToFileURL(require.resolve(job.bundler)));
  const defs = Object.fromEntries(job.namespaces.map(({ id, path }) => [id, path]));
  await build({ cwd: process.cwd(), defs, config: { shared: job.shared }, output: job.output });
  if (!imported) console.error("The imports could not be listed, so changes to them go unnoticed.");
  writeFileSync(path.join(job.output, "sources.json"), JSON.stringify(sources));
} catch (error) {
  if (!error.errors) console.error(error.message); // esbuild has printed its own
  process.exit(1);
}
