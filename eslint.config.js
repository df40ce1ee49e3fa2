import js from "@eslint/js";
import typescript from "typescript-eslint";

export default [
  { ignores: ["target", ".tools", "host/author/embedded", "host/server/web/vendor.js"] },
  js.configs.recommended,
  ...typescript.configs.recommended,
  // tsc knows the browser's globals.
  { files: ["host/server/web/*.js"], rules: { "no-undef": "off" } },
  { files: ["tests/browser/*.js"], languageOptions: { globals: { process: "readonly", fetch: "readonly" } } },
];
