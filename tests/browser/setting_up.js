// A tenant, its tokens, its connections and its components.
const { MILLRACE_TOKEN, SOURCE_PORT, TARGET_PORT } = process.env;

export async function tenant(admin) {
  await admin.signIn("wrong");
  await admin.see("[role=alert]", "wrong or revoked");
  await admin.look("sign-in");
  await admin.signIn(MILLRACE_TOKEN);
  await admin.press("New tenant");
  await admin.fill({ Name: "acme", "Allowed hosts": "127.0.0.1:door", "Disk in MB": "500" });
  await admin.press("Save");
  await admin.see("dialog [role=alert]", "door");
  await admin.fill({ "Allowed hosts": `127.0.0.1:${SOURCE_PORT}\n127.0.0.1:${TARGET_PORT}` });
  await admin.look("new-tenant");
  await admin.agree("Save");
  await admin.see("tr", /acme.*500 MB/);
  await admin.look("tenants");
}

export async function newToken(admin, name, role) {
  await admin.go("Tokens");
  await admin.press("New token");
  await admin.see("dialog");
  await admin.fill({ Name: name, Role: role });
  await admin.agree("Create");
  const token = await admin.page.locator(".secret").textContent();
  await admin.agree("Close");
  return token;
}

export async function connections(user) {
  await user.go("Connections");
  await user.press("New connection");
  await user.fill({ Type: "kafka", "properties.bootstrap.servers": "broker:9092" });
  await user.fill({
    Type: "mysql",
    Name: "store",
    hostname: "127.0.0.1",
    port: "door",
    username: "browser",
    password: "wrong",
  });
  await user.press("Save");
  await user.see("[role=alert]", "port");
  await user.fill({ port: SOURCE_PORT });
  await user.press("Test");
  await user.see("[role=alert]", "Access denied");
  await user.fill({ password: "hunter2" });
  await user.miss("[role=alert]", "Access denied");
  await user.agree("Save");

  // The password outlasts a second save.
  await user.pressIn("store", "Edit");
  await user.page.getByText("More settings").click();
  await user.fill({ "connect.timeout": "20s" });
  await user.look("connection");
  await user.agree("Save");
  await user.pressIn("connect.timeout: 20s", "Test");
  await user.see("[role=status]", "Connected");
  await user.agree("Close");

  for (const fields of [
    { Name: "warehouse", hostname: "127.0.0.1", port: TARGET_PORT, username: "root" },
    { Type: "variables", Name: "keys", Variable: "MASK_KEY", Value: "opensesame" },
  ]) {
    await user.press("New connection");
    await user.see("dialog");
    await user.fill(fields);
    await user.agree("Save");
  }
  await user.see("tr", /keys.*MASK_KEY/);
  await user.miss("main", /opensesame|hunter2/);
  await user.look("connections");
}

export async function components(user) {
  await user.go("Components");
  const dropped = await user.page.evaluateHandle(`{
    const transfer = new DataTransfer();
    transfer.items.add(new File(["junk"], "junk.wasm"));
    transfer;
  }`);
  await user.page.dispatchEvent(".drop", "drop", { dataTransfer: dropped });
  await user.see("[role=alert]", "junk is not a WebAssembly file");
  await user.page.locator("input[type=file]").setInputFiles("target/guests/mask.wasm");
  await user.see("td", /mask@[0-9a-f]{12}/);
  await user.look("components");
  await user.go("mask");
  await user.see("tr", /columns.*array.*required/);
  await user.fill({
    Sample: "id,email\n1,a@example.com\n2,",
    Config: '{"columns": ["email"], "key": "${MASK_KEY}"}',
  });
  await user.press("Try");
  await user.see(".grid td", /^[0-9a-f]{32}$/);
  await user.look("component");
}
