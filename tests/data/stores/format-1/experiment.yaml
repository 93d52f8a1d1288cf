actions:
- a
- b
- c
gate: true
learner: default
name: test
split: 1
store: store
