// Bundles the project and makes its component: `node build.js WORLD OUTPUT`, in the project's folder.
import { readFile, writeFile } from "node:fs/promises";
import { argv } from "node:process";

import { componentize } from "@bytecodealliance/componentize-js";
import { build } from "esbuild";

const [worldName, output] = argv.slice(2);
const sourcePath = "millrace-sdk/bundle.js";
await build({
  entryPoints: ["millrace-sdk/entry.js"],
  outfile: sourcePath,
  bundle: true,
  format: "esm",
  platform: "neutral",
  mainFields: ["module", "main"],
  external: ["millrace:*"],
  alias: { millrace: "./millrace-sdk/index.ts" },
});
const { component } = await componentize({
  sourcePath,
  // As text: whether its own WASI shim lets it read a file depends on the shim's version.
  witWorld: await readFile("millrace-sdk/wit/millrace.wit", "utf8"),
  worldName,
  disableFeatures: ["http", "fetch-event"],
});
await writeFile(output, component);
