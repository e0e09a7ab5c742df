# The built-in baseline already keeps .env files, SSH keys and git's hooks out of reach.
default: deny
rules:
  - {id: model, effect: permit, op: model}
  - {id: files, effect: permit, op: [fs.read, fs.write], target: "**"}
  - {id: sandbox, effect: permit, op: code}
  - {id: questions, effect: permit, op: ask}

  - id: no-keys
    effect: deny
    op: [fs.read, fs.write]
    target: ["**/*.key", "**/*.pem"]
    reason: Keys stay private.

  - id: automation
    effect: defer
    op: fs.write
    target: [".github/**", ".gitlab-ci.yml", "**/Makefile"]
    reason: These files run by themselves later, so a person reads the change first.
