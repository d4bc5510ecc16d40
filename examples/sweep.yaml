# How fast should exploration decay? From this folder:
#   wandb sweep sweep.yaml
#   wandb agent <the id that it prints>
program: track_a_run.py
command: ["${env}", "${interpreter}", "${program}"]
project: reweigh-example
method: grid
metric:
  name: true_value
  goal: maximize
parameters:
  env:
    values: [linear, quadratic]
  agent.beta:
    values: [0.0, 0.33, 0.5]
  scores:
    values: [auto, is]
  rounds:
    value: 10000
  seed:
    values: [0, 1, 2]
