# Four candidates a cycle. Try it from the project's folder:
#   banditflow simulate plugins/banditflow/demo/shuttle.csv.gz --windows 3 --config include/learners/trials.yaml
name: offers-trials
store: ./store
actions: [banner, coupon, none]
trials:
  candidates:
    - default
    - {learner: {type: vw, gamma_scale: 1000}}
    - learner: include.learners.linear:Linear
      grid: {temperature: [0.03, 0.3]}
  stop: {time: 10m, at_most: {loss: 0.01}}
