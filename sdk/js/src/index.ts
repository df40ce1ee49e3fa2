// Write Millrace transforms, routers and functions as typed functions over rows, or over columns.
import type { Field, Reject } from "./types";

export { Reject, sql } from "./types";

export type Fields = Record<string, Field<unknown>>;
export type Row<F extends Fields> = { [Name in keyof F]: F[Name]["value"] };
/** Some rows, as one array for each field. */
export type Columns<F extends Fields, Other = never> = {
  [Name in keyof F]: (F[Name]["value"] | Other)[];
};
export type Level = "debug" | "info" | "warn" | "error";

export interface Common<R extends Fields, C, S> {
  /** Each key of the config, with its default. A given value must have the default's type. */
  config?: C;
  /** Runs before a table's rows. What it gives takes the config's place from then on. */
  setup?(config: C): S;
  reads: R;
}

export interface Transform<R extends Fields, W extends Fields, C, S> extends Common<R, C, S> {
  /** Each takes its namesake's place, or goes at the end. */
  writes: W;
  remove?: string[];
  rename?: Record<string, string>;
  key?: string[];
  /** Gives one row for each. */
  map?(row: Row<R>, config: S): Row<W>;
  /** In place of `map`: gives any number of rows. */
  flatMap?(row: Row<R>, config: S): Row<W>[];
  /** In place of `map`: gives a value for each row in each column, or a `Reject` in its place. */
  mapColumns?(columns: Columns<R>, config: S): Columns<W, Reject>;
}

export interface Router<R extends Fields, C, S> extends Common<R, C, S> {
  /** Every table that a row may go to, as `database.table`. */
  tables(config: S): string[];
  route?(row: Row<R>, config: S): string;
  /** In place of `route`. */
  routeColumns?(columns: Columns<R>, config: S): (string | Reject)[];
}

export interface Scalar<R extends Fields, T, C, S> extends Common<R, C, S> {
  returns: Field<T>;
  call?(row: Row<R>, config: S): NoInfer<T>;
  /** In place of `call`. */
  callColumns?(columns: Columns<R>, config: S): (NoInfer<T> | Reject)[];
}

export const transform = <R extends Fields, W extends Fields, C = object, S = C>(
  definition: Transform<R, W, C, S>,
): Transform<R, W, C, S> & { world: string } => ({ ...definition, world: "transform" });

export const router = <R extends Fields, C = object, S = C>(
  definition: Router<R, C, S>,
): Router<R, C, S> & { world: string } => ({ ...definition, world: "router" });

/** A function for expressions. `reads` are its arguments, in their order. */
export const scalar = <R extends Fields, T, C = object, S = C>(
  definition: Scalar<R, T, C, S>,
): Scalar<R, T, C, S> & { world: string } => ({ ...definition, world: "function" });

/** The job. In a unit test, replace `readFile`. */
export const host = {
  log(level: Level, message: string): void {
    console.log(`${level}: ${message}`);
  },
  /** A file that the component's rule lists under `files`. Read it in `setup`. */
  readFile(name: string): Uint8Array {
    throw new Error(`there is no job to read ${name} from`);
  },
};
