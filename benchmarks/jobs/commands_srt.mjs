// srt as a library, set up once. Each line of stdin is a command; its status follows its output.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";

const { SandboxManager } = await import(process.argv[2]);
await SandboxManager.initialize({
  network: { allowedDomains: [], deniedDomains: [] },
  filesystem: { denyRead: [], allowWrite: ["."], denyWrite: [] },
});
for await (const line of createInterface({ input: process.stdin })) {
  const command = await SandboxManager.wrapWithSandbox(line);
  const child = spawn(command, { shell: true, stdio: ["ignore", "inherit", "inherit"] });
  const [status] = await once(child, "exit");
  SandboxManager.cleanupAfterCommand();
  console.log(`status ${status}`);
}
await SandboxManager.reset();
