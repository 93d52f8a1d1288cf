actions:
- nothing
- reminder
- coupon
max_share:
  coupon: 0.4
name: test
rewards:
  match: unit_id
  wait: 10m
store: store
