"""`run` and `collect`: commands that play an env."""

from pathlib import Path
from typing import Annotated

import typer

from reweigh.cli._common import Json, Output, Seed, Trust, Wandb, command_line, followers, settings
from reweigh.cli._learn import (
    Holdout,
    Learner,
    LearnerArgs,
    MaxShare,
    Reference,
    Scores,
    TimeLimit,
    holdout_of,
)
from reweigh.cli._policies import ActionCosts, Alpha, Baseline, By, Guardrails
from reweigh.studies.experiment._catalog import AGENTS, SB3_AGENTS
from reweigh.studies.experiment._procedure import Procedure
from reweigh.studies.experiment._simulation import Experiment

Env = Annotated[str, typer.Argument(help="A Gymnasium id, or a short name such as linear.")]
Agent = Annotated[
    str,
    typer.Option(
        help=f"{', '.join([*AGENTS, *SB3_AGENTS])}, a policy file to deploy, or module:factory."
    ),
]
Folder = Annotated[Path, typer.Option("--out", help="The folder for the results.")]
Rounds = Annotated[int, typer.Option(help="How many rounds to play.")]
BatchSize = Annotated[int, typer.Option(help="Rounds between the agent's updates.")]
Delay = Annotated[int, typer.Option(help="Rounds for which each reward is held back.")]
EnvArgs = Annotated[
    list[str] | None, typer.Option(metavar="K=V", help="A setting of the env; repeatable.")
]
AgentArgs = Annotated[
    list[str] | None, typer.Option(metavar="K=V", help="A setting of the agent; repeatable.")
]
ScoresArgs = Annotated[
    list[str] | None,
    typer.Option(metavar="K=V", help="A setting of the scores, such as clip=20; repeatable."),
]


def run(
    env: Env = Experiment.env,
    *,
    agent: Agent = Experiment.agent,
    rounds: Rounds = Experiment.rounds,
    seed: Seed = 0,
    folder: Folder = Path("reweigh-run"),
    batch_size: BatchSize = 1,
    delay: Delay = 0,
    env_arg: EnvArgs = None,
    agent_arg: AgentArgs = None,
    learner: Learner = "auto",
    learner_arg: LearnerArgs = None,
    scores: Scores = "auto",
    scores_arg: ScoresArgs = None,
    reference: Reference = None,
    action_costs: ActionCosts = None,
    max_share: MaxShare = None,
    time_limit: TimeLimit = None,
    holdout: Holdout = "0.25",
    baseline: Baseline = "logger",
    guardrail: Guardrails = None,
    by: By = None,
    alpha: Alpha = 0.05,
    trust: Trust = None,
    wandb: Wandb = None,
    as_json: Json = False,
) -> Output:
    """Collect a log, learn from its earlier rounds, and evaluate on the later ones."""
    experiment = Experiment(
        env=env,
        agent=agent,
        learner=learner,
        rounds=rounds,
        batch_size=batch_size,
        delay=delay,
        seed=seed,
        out=folder,
        env_settings=settings(env_arg, "--env-arg"),
        agent_settings=settings(agent_arg, "--agent-arg"),
        learner_settings=settings(learner_arg, "--learner-arg"),
        procedure=Procedure(
            scores=scores,
            scores_settings=settings(scores_arg, "--scores-arg"),
            reference=reference,
            action_costs=action_costs,
            max_share=max_share,
            time_limit=time_limit,
            holdout=holdout_of(holdout),
            baseline=baseline,
            guardrail=guardrail or (),
            by=by,
            alpha=alpha,
            trust=trust or (),
        ),
    )
    with followers(as_json, wandb, "run", experiment.config()) as callbacks:
        outcome = experiment.run(callbacks, command_line())
        if callbacks.tracker:
            callbacks.tracker.add_summary(outcome.truth)
    written = f"log.parquet, policy.rwp and report.html in {folder}"
    data = {"true_value": None, "optimal_value": None} | outcome.summary()
    return Output(data, outcome.text(written))


def collect(
    env: Env,
    *,
    out: Annotated[Path, typer.Option(help="The Parquet file to write.")],
    agent: Agent = Experiment.agent,
    rounds: Rounds = Experiment.rounds,
    seed: Seed = 0,
    batch_size: BatchSize = 1,
    delay: Delay = 0,
    env_arg: EnvArgs = None,
    agent_arg: AgentArgs = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint, if there is one.")
    ] = False,
    wandb: Wandb = None,
    as_json: Json = False,
) -> Output:
    """Let an agent play an env, and write the log."""
    experiment = Experiment(
        env=env,
        agent=agent,
        rounds=rounds,
        batch_size=batch_size,
        delay=delay,
        seed=seed,
        env_settings=settings(env_arg, "--env-arg"),
        agent_settings=settings(agent_arg, "--agent-arg"),
    )
    with followers(as_json, wandb, "collect", experiment.config()) as callbacks:
        log = experiment.collect(experiment.make_env(), out, callbacks, resume)
    mean = sum(float(block.rewards.sum()) for block in log.blocks()) / len(log)
    return Output(
        {"rounds": len(log), "n_actions": log.n_actions, "logged_value": mean},
        f"Wrote {len(log):,} rounds to {out}. Their mean reward is {mean:.4g}.",
    )
