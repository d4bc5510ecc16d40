"""The default learner: several reward models, blended by how well they predict unseen contexts."""
