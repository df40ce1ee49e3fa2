// An author's declaration behind the WIT interface.
import { type Buffers, type Writer, decode, writer } from "./arrays";
import { describe, reported } from "./errors";
import * as sdk from "./index";
import type { Common, Fields, Router, Scalar, Transform } from "./index";
import { type Call, type Fail, type Made, columnLoop, rowLoop } from "./loops";
import { type Column, type Field, Mistake, Reject } from "./types";

type Config = Record<string, unknown>;
type Guest = Common<Fields, Config, unknown> & { world: string };
type Schema = { columns: Column[]; key: Uint32Array };
type Batch = { rows: number; columns: Buffers[] };
type Rejection = { row: number; message: string };
type Opened = { plan: object; apply(batch: Batch): object };

const jsonType = (value: unknown): string =>
  value === null ? "null" : Array.isArray(value) ? "array" : typeof value;

function readConfig(guest: Guest, json: string): unknown {
  const [defaults, given] = [guest.config ?? {}, JSON.parse(json) as Config];
  if (jsonType(given) !== "object") throw new Mistake("`config` must be a set of keys");
  for (const [key, value] of Object.entries(given)) {
    if (!Object.hasOwn(defaults, key)) {
      throw new Mistake(
        `\`config\` has the unknown key \`${key}\`; it takes [${Object.keys(defaults).join(", ")}]`,
      );
    }
    if (defaults[key] !== null && jsonType(value) !== jsonType(defaults[key])) {
      throw new Mistake(`\`config.${key}\` must be of the type ${jsonType(defaults[key])}`);
    }
  }
  const config = { ...defaults, ...given };
  return guest.setup ? guest.setup(config) : config;
}

function configSchema(guest: Guest): string {
  const described = Object.entries(guest.config ?? {}).map(
    ([key, value]) =>
      [key, { type: value === null ? undefined : jsonType(value), default: value }] as const,
  );
  return JSON.stringify({
    type: "object",
    properties: Object.fromEntries(described),
    additionalProperties: false,
  });
}

const isSame = (a: string, b: string): boolean => a.toLowerCase() === b.toLowerCase();

function position(columns: { name: string }[], name: string): number {
  const index = columns.findIndex((column) => isSame(column.name, name));
  if (index >= 0) return index;
  throw new Mistake(
    `there is no column \`${name}\`; the columns are ${columns.map((column) => column.name).join(", ")}`,
  );
}

/** What the author's function has made of one batch. */
interface Evaluated extends Made {
  fail: Fail;
  /** Encodes one of the columns, and rejects the rows whose values it cannot hold. */
  write(column: number, writer: Writer): Buffers;
  /** Grows as columns are written. */
  rejected: Rejection[];
}

/** `methods` are the ways to declare the work, of which the guest has one. `columns` are those of `reads`. */
function evaluator(
  {
    guest,
    config,
    writes,
  }: { guest: Common<Fields, Config, unknown> } & Pick<Call, "config" | "writes">,
  methods: string[],
  columns: Column[],
): (batch: Batch) => Evaluated {
  const [method, ...others] = methods.filter((name) => Reflect.get(guest, name));
  if (!method || others.length) throw new Mistake(`it needs one of \`${methods.join("`, `")}\``);
  const fields = Object.entries(guest.reads);
  fields.forEach(([name, field], index) => {
    const { dataType, nullable } = columns[index];
    if (!field.holds(dataType)) {
      throw new Mistake(
        `\`${name}\` is read as a type that cannot hold every value of this ${dataType.tag} column`,
      );
    }
    if (nullable && !field.isNullable)
      throw new Mistake(`\`${name}\` may be NULL, so it needs \`.nullable()\``);
  });
  const call = { guest, method, config, reads: Object.keys(guest.reads), writes };
  const loop = method.endsWith("Columns") ? columnLoop(call) : rowLoop(call, method === "flatMap");
  const blamed = `the result of ${method}`;
  return (batch) => {
    const inputs = fields.map(([, field], index) =>
      decode(batch.columns[index], columns[index].dataType, field, batch.rows),
    );
    const rejected: Rejection[] = [];
    const isRejected = new Uint8Array(batch.rows);
    const fail: Fail = (row, error) => {
      if (isRejected[row]) return;
      isRejected[row] = 1;
      rejected.push({ row, message: describe(error, blamed) });
    };
    const made = loop(batch.rows, inputs, fail);
    return {
      ...made,
      fail,
      write: (column, writer) =>
        writer(made.columns[column], (index, why) => {
          const row = made.parents?.[index] ?? index;
          if (!isRejected[row]) fail(row, why instanceof Reject ? why : why());
        }),
      rejected,
    };
  };
}

/** The indices of the columns that are read, and those columns. */
function byName(reads: Fields, schema: Schema): [Uint32Array, Column[]] {
  const indices = Object.keys(reads).map((name) => position(schema.columns, name));
  return [Uint32Array.from(indices), indices.map((index) => schema.columns[index])];
}

function openTransform(
  guest: Transform<Fields, Fields, Config, unknown>,
  config: unknown,
  schema: Schema,
): Opened {
  const [reads, read] = byName(guest.reads, schema);
  const outputs = schema.columns.map(
    ({ name }, input): { name: string; input: number; written?: [string, Field<unknown>] } => ({
      name,
      input,
    }),
  );
  let key = Array.from(schema.key, (index) => schema.columns[index].name);
  for (const written of Object.entries(guest.writes)) {
    const namesake = outputs.find((output) => isSame(output.name, written[0]));
    if (namesake) namesake.written = written;
    else outputs.push({ name: written[0], input: 0, written });
  }
  for (const name of guest.remove ?? []) outputs.splice(position(outputs, name), 1);
  for (const [old, name] of Object.entries(guest.rename ?? {})) {
    outputs[position(outputs, old)].name = name;
    key = key.map((part) => (isSame(part, old) ? name : part));
  }
  const columns = outputs.map(({ name, input, written }) =>
    written
      ? {
          tag: "computed",
          val: {
            name,
            dataType: written[1].dataType,
            nullable: written[1].isNullable,
            comment: "",
          },
        }
      : { tag: "passed", val: { input, name } },
  );
  const computed = outputs.flatMap(({ written }) => (written ? [written] : []));
  const writers = computed.map(([name, field]) => writer(name, field));
  const writes = computed.map(([name]) => name);
  const evaluate = evaluator({ guest, config, writes }, ["map", "flatMap", "mapColumns"], read);
  return {
    plan: {
      reads,
      columns,
      key: Uint32Array.from(guest.key ?? key, (part) => position(outputs, part)),
      oneToOne: !guest.flatMap,
    },
    apply(batch) {
      const { write, parents, rejected } = evaluate(batch);
      return {
        columns: writers.map((writer, column) => write(column, writer)),
        parents: parents && new Uint32Array(parents),
        rejected,
      };
    },
  };
}

function openRouter(
  guest: Router<Fields, Config, unknown>,
  config: unknown,
  schema: Schema,
): Opened {
  const [reads, read] = byName(guest.reads, schema);
  const tables = new Map([...new Set(guest.tables(config))].map((name, index) => [name, index]));
  const destinations = [...tables.keys()].map((name) => {
    const [database, table, ...rest] = name.split(".");
    if (!table || rest.length)
      throw new Mistake(`\`${name}\` is not of the form \`database.table\``);
    return { database, table };
  });
  const evaluate = evaluator({ guest, config }, ["route", "routeColumns"], read);
  return {
    plan: { reads, destinations },
    apply(batch) {
      const { columns, fail, rejected } = evaluate(batch);
      const [names, chosen] = [columns[0], new Uint32Array(batch.rows)];
      for (let row = 0; row < batch.rows; row++) {
        const name = names[row];
        const found = tables.get(name as string);
        if (found !== undefined) chosen[row] = found;
        else
          fail(
            row,
            name instanceof Reject ? name : new Reject(`\`${name}\` is not among its tables`),
          );
      }
      return { destinations: chosen, rejected };
    },
  };
}

function openScalar(
  guest: Scalar<Fields, unknown, Config, unknown>,
  config: unknown,
  columns: Column[],
): Opened {
  const taken = Object.keys(guest.reads).length;
  if (columns.length !== taken)
    throw new Mistake(`it is given ${columns.length} arguments, and takes ${taken}`);
  const evaluate = evaluator({ guest, config }, ["call", "callColumns"], columns);
  const writeResult = writer("result", guest.returns);
  return {
    plan: { dataType: guest.returns.dataType, nullable: guest.returns.isNullable },
    apply(batch) {
      const { write, rejected } = evaluate(batch);
      return { values: write(0, writeResult), rejected };
    },
  };
}

const OPENERS = { transform: openTransform, router: openRouter, function: openScalar };

/** The default export of the author's file, once that has run. */
let declared: Guest | undefined;

function declaration(world: string): Guest {
  if (declared?.world === world) return declared;
  throw new Mistake(
    `its default export must be \`${world === "function" ? "scalar" : world}({...})\``,
  );
}

/** For a component that is built with its author's file. */
export function declare(world: string, guest: Guest): void {
  declared = guest;
  declaration(world);
}

/** Runs a script, which has been bundled as a CommonJS module. Gives its world. */
export function load(_fileName: string, source: Uint8Array): string[] {
  return reported(() => {
    const module = { exports: {} as Guest & { default?: Guest } };
    const code = `(function (module, require) { ${new TextDecoder().decode(source)}\n})\n//# sourceURL=bundle.js`;
    (0, eval)(code)(module, (name: string) => {
      if (name === "millrace") return sdk;
      throw new Error(
        `\`${name}\` is not part of this script; bundle it with \`millrace guest build\``,
      );
    });
    declared = module.exports.default ?? module.exports;
    return declared.world ? [declared.world] : [];
  });
}

/** The interface that `world` exports. */
export function exported(
  world: keyof typeof OPENERS,
  imports: typeof sdk.host & { separateTexts(): void },
): object {
  Object.assign(sdk.host, imports);
  // The last argument is the schema, or a function's arguments.
  const open = (config: string, ...rest: unknown[]): Opened =>
    reported(() => {
      const guest = declaration(world);
      return OPENERS[world](guest as never, readConfig(guest, config), rest.at(-1) as never);
    });

  class Resource {
    constructor(private readonly opened: Opened) {}

    static open(config: string, ...rest: unknown[]): Resource {
      imports.separateTexts();
      return new Resource(open(config, ...rest));
    }

    apply(batch: Batch): object {
      return reported(() => this.opened.apply(batch));
    }

    route(batch: Batch): object {
      return this.apply(batch);
    }
  }

  return {
    configSchema: (): string => configSchema(declaration(world)),
    plan: (config: string, ...rest: unknown[]): object => open(config, ...rest).plan,
    TableTransform: Resource,
    TableRouter: Resource,
    Call: Resource,
  };
}
