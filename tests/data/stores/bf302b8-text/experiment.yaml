actions:
- billing
- delivery
- other
features:
  text:
  - message
name: test
store: store
