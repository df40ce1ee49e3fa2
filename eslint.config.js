import js from "@eslint/js";
import typescript from "typescript-eslint";

export default [
  { ignores: ["target", ".tools", "host/author/carried"] },
  js.configs.recommended,
  ...typescript.configs.recommended,
];
