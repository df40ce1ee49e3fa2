// Makes a component: `node build.js COMPONENTIZE_JS SOURCE WORLD OUTPUT`, in the folder of the source.
import { readFile, writeFile } from "node:fs/promises";
import { argv } from "node:process";
import { pathToFileURL } from "node:url";

const [library, sourcePath, worldName, output] = argv.slice(2);
const { componentize } = await import(pathToFileURL(library).href);
const { component } = await componentize({
  sourcePath,
  // As text: whether its own WASI shim lets it read a file depends on the shim's version.
  witWorld: await readFile("wit/millrace.wit", "utf8"),
  worldName,
  disableFeatures: ["http", "fetch-event"],
});
await writeFile(output, component);
