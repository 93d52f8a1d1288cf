actions: null
catalogue: items.csv
name: test
store: store
