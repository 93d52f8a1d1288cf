# A banditflow experiment. Relative paths are relative to this file.
name: offers
store: ./store/offers  # every Airflow worker and the server must see this folder
actions: [banner, coupon, none]  # or leave out, if each request brings its own
schedule: "@hourly"  # a window is the time between two ticks
rewards:
  wait: 10m  # how long after its decision a reward counts
  default: 0  # the reward of a decision that got none
# serving:
#   url: http://127.0.0.1:8080  # with this, each deploy waits until the server has the model
