"""What is true of an experiment: records, their journal in files or DynamoDB, and the state they fold to."""
