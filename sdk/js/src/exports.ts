// An author's declaration behind the WIT interface.
import { type Buffers, type Cell, encode, reader, toCell } from "./arrays";
import {
  type Common,
  type Fields,
  type Router,
  type Row,
  type Scalar,
  type Transform,
  host,
} from "./index";
import { type Column, type Field, Reject } from "./types";

type Config = Record<string, unknown>;
type Guest = Common<Fields, Config, unknown> & { world: string };
type Schema = { columns: Column[]; key: Uint32Array };
type Batch = { rows: number; columns: Buffers[] };
type Rejection = { row: number; message: string };
type Opened = { plan: object; apply(batch: Batch): object };

/** Says all that there is to say, so it is shown without its name. */
class Mistake extends Error {}

/** The bindings take a thrown string for a function's own error. */
function reported<T>(work: () => T): T {
  try {
    return work();
  } catch (error) {
    const payload = (error as { payload?: unknown } | null)?.payload;
    throw error instanceof Mistake || error instanceof Reject
      ? error.message
      : String(payload ?? error);
  }
}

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

/** Calls `work` with each row, whose fields come from `columns`. It gives the rejections. */
type Each = (batch: Batch, work: (row: Row<Fields>, index: number) => void) => Rejection[];

function rowsOf(reads: Fields, columns: Column[]): Each {
  const fields = Object.entries(reads);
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
  return (batch, work) => {
    const readers = fields.map(([, field], index) =>
      reader(batch.columns[index], columns[index].dataType, field),
    );
    const rejected: Rejection[] = [];
    for (let index = 0; index < batch.rows; index++) {
      const row: Row<Fields> = {};
      for (let field = 0; field < fields.length; field++)
        row[fields[field][0]] = readers[field](index);
      try {
        work(row, index);
      } catch (error) {
        if (!(error instanceof Reject)) throw error;
        rejected.push({ row: index, message: error.message });
      }
    }
    return rejected;
  };
}

function byName(reads: Fields, schema: Schema): [Uint32Array, Each] {
  const indices = Object.keys(reads).map((name) => position(schema.columns, name));
  return [
    Uint32Array.from(indices),
    rowsOf(
      reads,
      indices.map((index) => schema.columns[index]),
    ),
  ];
}

function openTransform(
  guest: Transform<Fields, Fields, Config, unknown>,
  config: unknown,
  schema: Schema,
): Opened {
  if (!guest.map === !guest.flatMap)
    throw new Mistake("a transform needs either `map` or `flatMap`");
  const [reads, each] = byName(guest.reads, schema);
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
  const oneToOne = !guest.flatMap;
  return {
    plan: {
      reads,
      columns,
      key: Uint32Array.from(guest.key ?? key, (part) => position(outputs, part)),
      oneToOne,
    },
    apply(batch) {
      const [made, parents]: [Cell[][], number[]] = [[], []];
      const toCells = (row: Row<Fields>): Cell[] =>
        computed.map(([name, field]) => toCell(row[name], name, field));
      const rejected = each(batch, (row, index) => {
        const rows = guest.map ? [guest.map(row, config)] : (guest.flatMap?.(row, config) ?? []);
        for (const cells of rows.map(toCells)) {
          made[oneToOne ? index : made.length] = cells;
          parents.push(index);
        }
      });
      const rows = Array.from(
        { length: oneToOne ? batch.rows : made.length },
        (_, row): Cell[] | undefined => made[row],
      );
      const arrays = computed.map(([, field], index) =>
        encode(
          rows.map((row) => row?.[index] ?? null),
          field.dataType,
        ),
      );
      return {
        columns: arrays,
        parents: oneToOne ? undefined : Uint32Array.from(parents),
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
  const [reads, each] = byName(guest.reads, schema);
  const tables = new Map([...new Set(guest.tables(config))].map((name, index) => [name, index]));
  const destinations = [...tables.keys()].map((name) => {
    const [database, table, ...rest] = name.split(".");
    if (!table || rest.length)
      throw new Mistake(`\`${name}\` is not of the form \`database.table\``);
    return { database, table };
  });
  return {
    plan: { reads, destinations },
    apply(batch) {
      const chosen = new Uint32Array(batch.rows);
      const rejected = each(batch, (row, index) => {
        const table = guest.route(row, config);
        const found = tables.get(table);
        if (found === undefined) throw new Reject(`\`${table}\` is not among its tables`);
        chosen[index] = found;
      });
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
  const [each, { dataType, isNullable }] = [rowsOf(guest.reads, columns), guest.returns];
  return {
    plan: { dataType, nullable: isNullable },
    apply(batch) {
      const cells = new Array<Cell>(batch.rows).fill(null);
      const rejected = each(batch, (row, index) => {
        cells[index] = toCell(guest.call(row, config), "result", guest.returns);
      });
      return { values: encode(cells, dataType), rejected };
    },
  };
}

/** The interface that `world` exports. */
export function exported(world: string, guest: Guest, imports: typeof host): object {
  if (guest.world !== world)
    throw new Error(`guest.json says ${world}, and the default export is none`);
  Object.assign(host, imports);
  const opener = { transform: openTransform, router: openRouter, function: openScalar }[world];
  // The last argument is the schema, or a function's arguments.
  const open = (config: string, ...rest: unknown[]): Opened =>
    reported(() => opener!(guest as never, readConfig(guest, config), rest.at(-1) as never));

  class Resource {
    constructor(private readonly opened: Opened) {}

    static open(config: string, ...rest: unknown[]): Resource {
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
    configSchema: (): string => configSchema(guest),
    plan: (config: string, ...rest: unknown[]): object => open(config, ...rest).plan,
    TableTransform: Resource,
    TableRouter: Resource,
    Call: Resource,
  };
}
