// The parts of the API's records that several pages use. /openapi.json has them in full.

// eslint-disable-next-line @typescript-eslint/no-explicit-any
type Json = any;
type Children = import("preact").ComponentChildren;

interface Problem {
  message: string;
  help?: string | null;
  line?: number | null;
  /** That of the HTTP answer. */
  status?: number;
}

interface Token {
  id: string;
  name: string;
  tenant: string | null;
  role: "read" | "write" | "admin";
  created_at: string;
}

interface Tenant {
  name: string;
  allowed_hosts: string[];
  quotas: Record<string, number>;
}

interface Run {
  id: string;
  pipeline: string;
  action: string;
  state: string;
  version: number | null;
  started_by: string;
  created_at: string;
  started_at: string | null;
  ended_at: string | null;
  rows_written: number;
  is_stopping: boolean;
  waiting: string | null;
  summary: string | null;
  flags: string[];
  error: Problem | null;
}

interface Schedule {
  timing: { cron: string | null; time_zone: string | null; freshness: string | null };
  next_at: string | null;
  failures: number;
  is_paused: boolean;
}

interface Pipeline {
  name: string;
  text: string;
  version: number;
  saved_at: string;
  saved_by: string | null;
}

interface PipelineStatus extends Omit<Pipeline, "text"> {
  mode: "snapshot" | "increment" | "streaming";
  components: string[];
  schedule: Schedule | null;
  run: Run | null;
  lag_seconds: number | null;
  pending_changes: string[];
}

interface Connection {
  name: string;
  type: string;
  settings: Record<string, string>;
  secrets: string[];
}

interface ConnectionKey {
  name: string;
  description: string | null;
  is_secret: boolean;
  is_required: boolean;
  is_common: boolean;
  is_multiline: boolean;
  choices: string[];
  default: string | null;
}

interface ComponentVersion {
  reference: string;
  sha256: string;
  size: number;
  world: string;
  config_schema: Json;
  uploaded_at: string;
}

interface Component {
  name: string;
  versions: ComponentVersion[];
}
