# Ablation: sigma squared is drawn uniformly, in training and sampling, in place of the Gumbel schedule.
extends: langflow-lm1b
objective: {schedule: uniform_sigma2}
