default: deny
rules:
  - {id: files, effect: permit, op: [fs.read, fs.write], target: "**"}
  - {id: sandbox, effect: permit, op: code}

  - id: generated
    effect: deny
    op: fs.read
    target:
      - "**/.git/**"
      - "**/.venv*/**"
      - "**/venv/**"
      - "**/node_modules/**"
      - "**/__pycache__/**"
      - "**/.*_cache/**"
      - "**/.hypothesis/**"
    reason: Nobody wrote these by hand.

  - id: outgoing
    effect: defer
    op: tool
    target: announce
    reason: A person reads what goes out.
