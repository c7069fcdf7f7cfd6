"""`plan recipe.yaml`: what each stage that is still to run takes from each source."""

from argparse import Namespace

from shardeck._base import checks
from shardeck._cli import plot
from shardeck._cli.orders import flag
from shardeck._cli.output import Answer
from shardeck._cli.states import read_state
from shardeck._recipes import Leg, OpenRecipe, legs_of, scale_of

_APPLY = ("command", "recipe", "scale", "state", "key", "plot", "json", "world_size", "batch_size")


def answer(args: Namespace) -> Answer:
    for name, value in vars(args).items():
        if name not in _APPLY and value is not None and value is not False:
            raise ValueError(f"{flag(name)} does not apply: the recipe describes the run")
    for name, needed in (("key", "state"), ("batch_size", "world_size")):
        if getattr(args, name) is not None and getattr(args, needed) is None:
            raise ValueError(f"{flag(name)} needs {flag(needed)}")
    state = None if args.state is None else read_state(args.state, args.key)
    scale = args.scale if args.scale is not None else 1 if state is None else scale_of(state)
    recipe = OpenRecipe(args.recipe, scale)
    if not (legs := legs_of(recipe, state)):
        return {"stages_left": 0}
    if args.world_size is not None:
        _check_job(recipe, legs, args.world_size, args.batch_size)
    if args.plot is not None:
        plot.draw_recipe(legs, recipe.sources, args.plot)
    facts: Answer = {"seed": recipe.seed} | ({"scale": float(scale)} if scale != 1 else {})
    facts |= {} if state is None else {"saved_update": legs[0].start}
    named = {name for stage in recipe.stages for name in stage.weights}
    if unread := [name for name in recipe.sources if name not in named]:
        facts["in_no_stage"] = ", ".join(unread)
    return facts | {
        "updates": legs[-1].updates.stop,
        "tokens" if state is None else "tokens_left": sum(leg.tokens for leg in legs),
        "stages": [_stage(recipe, leg) for leg in legs],
        "sources": [row for leg in legs for row in _sources(recipe, leg)],
    }


def _check_job(recipe: OpenRecipe, legs: list[Leg], ranks: int, batch_size: int | None) -> None:
    step = checks.integer("--world-size", ranks, 1)
    step *= 1 if batch_size is None else checks.integer("--batch-size", batch_size, 1)
    for leg in legs:
        for size in (size for _, size in leg.sizes if size % step):
            raise recipe.origin.refusal(
                ("stages", leg.stage.name, "batch_tokens"),
                f"makes updates of {size:,} sequences, which is no multiple of the {step:,} that "
                "this job takes in a step",
            )


def _stage(recipe: OpenRecipe, leg: Leg) -> Answer:
    real = sum(use.tokens for use in leg.uses.values())
    return {
        "stage": leg.stage.name,
        "from_update": leg.start,
        "updates": leg.updates.stop - leg.start,
        "seq_len": leg.stage.seq_len,
        "sequences_an_update": ", ".join(
            f"{size} from {first}" if first > leg.start else str(size) for first, size in leg.sizes
        ),
        "tokens": leg.tokens,
        "percent_padding": round(100 * (1 - real / leg.tokens), 2),
    } | ({"balanced": leg.stage.name in recipe.balanced} if recipe.balanced else {})


def _sources(recipe: OpenRecipe, leg: Leg) -> list[Answer]:
    real, rows = sum(use.tokens for use in leg.uses.values()), []
    for name in (name for name in recipe.sources if name in leg.uses):
        use, asked = leg.uses[name], leg.stage.weights[name]
        notes = ["limited by max_laps"] * (name in leg.note["lowered"] and len(leg.uses) > 1)
        notes += ["begins a new lap"] * use.is_new_lap
        if use.before.draws < use.before.rest.rows and use.before.pieces < leg.stage.seq_len:
            notes.append(f"contexts of {use.before.pieces:,} until its lap ends")
        row = {"stage": leg.stage.name, "source": name, "tokens": use.tokens}
        row |= {"share": use.tokens / real, "asked": asked, "laps": use.after.laps}
        rows.append(row | {"note": ", ".join(notes)})
    return rows
