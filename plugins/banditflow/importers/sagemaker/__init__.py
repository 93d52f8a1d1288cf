"""Migration from the SageMaker RL orchestrator."""
