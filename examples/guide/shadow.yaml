mode: shadow
default: deny
include: [policy.yaml]
