// The JavaScript guest's entry point: one expression, which the host calls. Values travel as
// wire.py lays them out. Nothing here confines anything; the host does that.
(source, entry, seed) => {
  const { stdout, stderr, syscall, end } = globalThis;
  for (const name of ["stdout", "stderr", "syscall", "end"]) delete globalThis[name];

  // sfc32. QuickJS seeds its own from the clock, so runs that start together would draw alike.
  let [a, b, c, count] = seed;
  Math.random = () => {
    const drawn = (a + b + count) >>> 0;
    [a, b, c] = [b ^ (b >>> 9), (c + (c << 3)) | 0, (((c << 21) | (c >>> 11)) + drawn) | 0];
    count += 1;
    return drawn / 2 ** 32;
  };

  const tag = (...parts) => ({ $: parts });
  const each = (object, change) => Object.entries(object).map(([key, v]) => [key, change(v)]);
  const pack = (value) => {
    if (value === undefined || value === null) return null;
    if (typeof value === "bigint") return tag("int", value.toString(16));
    if (typeof value === "number" && !Number.isFinite(value))
      return tag("float", value > 0 ? "inf" : value < 0 ? "-inf" : "nan");
    if (typeof value === "function" || typeof value === "symbol")
      throw new TypeError(`a ${typeof value} can't cross the sandbox's boundary`);
    if (typeof value !== "object") return value;
    if (value instanceof Uint8Array) return tag("bytes", value.toBase64());
    if (value instanceof Date) return value.toISOString();
    if (Array.isArray(value) || value instanceof Set) return Array.from(value, pack);
    if (value instanceof Map) return tag("dict", Array.from(value, pack));
    return "$" in value ? tag("dict", each(value, pack)) : Object.fromEntries(each(value, pack));
  };
  const untag = {
    bytes: (data) => Uint8Array.fromBase64(data),
    int: (data) => (data[0] === "-" ? -BigInt(data.slice(1)) : BigInt(data)),
    float: (data) => Number(data.replace("inf", "Infinity")),
    dict: (pairs) => Object.fromEntries(pairs.map(unpack)),
  };
  const unpack = (node) => {
    if (node === null || typeof node !== "object") return node;
    if (Array.isArray(node)) return node.map(unpack);
    return "$" in node ? untag[node.$[0]](node.$[1]) : Object.fromEntries(each(node, unpack));
  };
  const call = (name, args) => {
    const reply = unpack(JSON.parse(syscall(JSON.stringify(pack([name, args])))));
    if ("value" in reply) return reply.value;
    throw Object.assign(new Error(reply.args.at(-1)), reply.fields, { name: reply.error });
  };

  const show = (value) => {
    if (typeof value !== "object" || value instanceof Error) return String(value);
    return JSON.stringify(value, (_, item) => {
      if (typeof item === "bigint") return `${item}`;
      return item instanceof Set || item instanceof Map ? [...item] : item;
    });
  };
  const printer = (stream) => (...values) =>
    stream(`${values.map(show).join(" ")}\n`.toWellFormed());
  const [log, error] = [printer(stdout), printer(stderr)];
  globalThis.console = { log, info: log, debug: log, warn: error, error };
  globalThis.scriptArgs = entry.argv ?? [];
  globalThis.libos = {
    call: (name, args = {}) => call("call", { name, args }),
    ask: (question) => call("ask", { question }),
    fetch: (url, { method = "GET", headers = {}, body = "" } = {}) =>
      call("fetch", { url, method, headers, body }),
    read_skill: (name, path = "SKILL.md") => call("read_skill", { name, path }),
    memory: {
      get: (key) => call("memory.get", { key }),
      put: (key, value) => call("memory.put", { key, value }),
    },
    fs: {
      read: (path) => call("fs.read", { path }),
      read_bytes: (path) => call("fs.read_bytes", { path }),
      list: (path = ".") => call("fs.list", { path }),
      search: (pattern, path = ".") => call("fs.search", { pattern, path }),
      write: (path, data) => call("fs.write", { path, data }),
      edit: (path, old, replacement) => call("fs.edit", { path, old, new: replacement }),
      delete: (path) => call("fs.delete", { path }),
      move: (source, destination) => call("fs.move", { source, destination }),
    },
  };

  const run = async () => {
    // On the first line, so that the source keeps its line numbers. A #! line is only legal first.
    const name = entry.function;
    const ending = name ? `return typeof ${name} === "function" && ${name}` : "";
    const tool = await (0, eval)(`(async () => {${source.replace(/^#!/, "//")}\n;${ending}})`)();
    if (name && !tool) throw new ReferenceError(`the source defines no function ${name}`);
    if (entry.args) call("return", { value: await tool(entry.args) });
  };
  const describe = (thrown) => {
    if (thrown === null) return "InternalError: out of memory"; // too little to make an Error
    if (!(thrown instanceof Error)) return `Uncaught ${show(thrown)}`;
    const frames = `${thrown.stack}`.split("\n").filter((frame) => frame.includes("<input>"));
    return [...frames.reverse(), `${thrown}`].join("\n").replaceAll("<input>", "<code>");
  };
  run().then(() => end(""), (thrown) => end(describe(thrown).toWellFormed()));
}
