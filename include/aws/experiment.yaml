# Every AWS part switched on. Each value in CAPITALS is an output of stack.yaml; docs/aws.md has the steps.
# Remove a section, and that part runs where it did before.
name: offers
store: s3://BUCKET/store
actions: [banner, coupon, none]
schedule: "@hourly"
rewards: {wait: 10m, grace: 3m}  # the grace must outlast Firehose's buffer

aws:
  region: REGION
  image: REPOSITORY:1
  role: JOB_ROLE
  dynamodb: {table: TABLE}
  athena: {database: DATABASE, workgroup: WORKGROUP}
  training: {instance_type: ml.m5.large, spot: true}
  evaluation: {instance_type: ml.m5.large}
  endpoint: {name: offers, instance_type: ml.m5.large, instances: 1, role: SERVER_ROLE}
  firehose: {decisions: DECISION_STREAM, rewards: REWARD_STREAM}
  cloudwatch:
