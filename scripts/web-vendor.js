// Bundles the web page's libraries into vendor.js, and writes their licences into vendor.txt.
import { readFileSync, readdirSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const FOLDER = "host/server/web";

const { metafile } = await build({
  entryPoints: [`${FOLDER}/vendor.ts`],
  outfile: `${FOLDER}/vendor.js`,
  banner: { js: "// Generated from vendor.ts. vendor.txt names the libraries and their licences." },
  bundle: true,
  format: "esm",
  minify: true,
  metafile: true,
});
const inputs = Object.keys(metafile.inputs);
const packages = inputs.flatMap((path) => path.match(/^.*node_modules\/(?:@[^/]+\/)?[^/]+/) ?? []);
const notices = [...new Set(packages)].sort().map((folder) => {
  const { name, version } = JSON.parse(readFileSync(`${folder}/package.json`, "utf8"));
  const licence = readdirSync(folder).find((file) => /^licen[cs]e/i.test(file));
  return `${name} ${version}\n\n${readFileSync(`${folder}/${licence}`, "utf8").trim()}\n`;
});
writeFileSync(`${FOLDER}/vendor.txt`, notices.join(`\n${"-".repeat(80)}\n\n`));
