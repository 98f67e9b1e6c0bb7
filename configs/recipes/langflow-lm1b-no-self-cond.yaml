# Ablation: no self-conditioning.
extends: langflow-lm1b
objective: {self_cond_prob: 0}
