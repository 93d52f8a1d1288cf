actions:
- a
- b
- c
gate: true
learner: default
name: test
split: 0.9
store: store
trials:
  candidates:
  - default
  - learner:
      floor: 1
    name: aimless
