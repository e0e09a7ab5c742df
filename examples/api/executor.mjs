// Pays only with a permit: node executor.mjs KEYS_FILE PERMIT ACTION_JSON
// LIBOS_URL is the server, and LIBOS_TOKEN has the role executor. Node 18 or later, no packages.
import { createHash, createPublicKey, verify } from "node:crypto";
import { appendFileSync, readFileSync } from "node:fs";

// RFC 8785.
function canonical(value) {
  if (Array.isArray(value)) return `[${value.map(canonical)}]`;
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const member = (key) => `${JSON.stringify(key)}:${canonical(value[key])}`;
  return `{${Object.keys(value).sort().map(member)}}`;
}

function digest({ op, target, args = {} }) {
  return createHash("sha256").update(canonical({ op, target, args })).digest("hex");
}

// Needs no network. Returns the permit's claims.
function check(permit, action, keys) {
  const [header, claims, signature = ""] = permit.split(".");
  const signed = Buffer.from(`${header}.${claims}`);
  const signs = (key) =>
    verify(null, signed, createPublicKey({ key, format: "jwk" }), Buffer.from(signature, "base64url"));
  if (!keys.some(signs)) throw new Error("The permit's signature is wrong.");
  const said = JSON.parse(Buffer.from(claims, "base64url"));
  if (said.exp * 1000 <= Date.now()) throw new Error("The permit has expired.");
  if (said.digest !== digest(action)) throw new Error("The permit is for another action.");
  return said;
}

async function post(path, body) {
  const response = await fetch(`${process.env.LIBOS_URL}/v1/actions/${path}`, {
    method: "POST",
    headers: { Authorization: `Bearer ${process.env.LIBOS_TOKEN}`, "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

function pay({ to, amount }) {
  appendFileSync("ledger.jsonl", `${JSON.stringify({ to, amount })}\n`);
  return `paid ${amount} to ${to}`;
}

try {
  const [file, permit, text] = process.argv.slice(2);
  const action = JSON.parse(text);
  if (action.op !== "tool" || action.target !== "pay") throw new Error("This executor only pays.");
  const { jti } = check(permit, action, JSON.parse(readFileSync(file)).keys);
  await post(`${jti}/redeem`, { permit, digest: digest(action) });
  // If paying throws, nothing is reported, and a person is asked whether it happened.
  const { result } = await post(`${jti}/outcome`, { result: pay(action.args) });
  console.log(result);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
