"""HTTP to the outside, the proxy that sandboxes talk to, and the secrets added in between."""
