default: permit
labels:
  untrusted: [{op: fs.read, target: "inbox/**"}]
rules:
  - id: known-recipients
    effect: deny
    op: tool
    target: send_mail
    labelled: untrusted
    unless: {from: {to: goal}}
    reason: After reading the inbox, mail goes only to those whom the user named.
