"""Tunes AdamHP's variants and Keras's Adam and AdamW, with the same number of trials each.

Every optimizer tries a grid of c0, or of learning rates, at a tenth of the length and at
the full length. The summary says how much is lost by keeping the short run's best value.
The flags of the recipe apply to every trial.
"""

from . import cli, resnet, transformer
from .config import BASELINES, VARIANTS, RecipeError

RECIPES = {"resnet": resnet.PRESETS, "transformer": transformer.PRESETS}
OPTIMIZERS = (*VARIANTS, *BASELINES)
SWEPT = ("optimizer", "variant", "c0", "learning_rate", "monitor_every", "eval_every")
FLAGS = {
    "recipe": cli.one_of("The model to tune; by default the ResNet.", *RECIPES),
    "preset": cli.text("One of the recipe's presets."),
    "optimizers": cli.listed(f"Which of {','.join(OPTIMIZERS)} to tune; by default all."),
    "trials": cli.integer("Values for each optimizer at each length; by default 5.", most=25),
    **{name: flag for name, flag in (cli.FLAGS | resnet.FLAGS).items() if name not in SWEPT},
}


def main() -> None:
    with cli.errors_in_one_line():
        given = cli.parse(__doc__, FLAGS)
        recipe, trials = given.pop("recipe", "resnet"), given.pop("trials", 5)
        names = list(dict.fromkeys(given.pop("optimizers", OPTIMIZERS)))
        if unknown := set(names) - set(OPTIMIZERS):
            raise RecipeError(
                f"--optimizers: {min(unknown)} is not one of {', '.join(OPTIMIZERS)}."
            )
        if given.get("preset", "quick") not in RECIPES[recipe]:
            raise RecipeError(
                f"--preset={given['preset']} is not one of {', '.join(RECIPES[recipe])}."
            )
        given.setdefault("output_dir", cli.new_folder(f"sweep-{recipe}"))
        config = cli.configure(RECIPES[recipe], given)
        if config.steps < 110:
            raise RecipeError(f"--steps={config.steps}: a sweep needs 110, so a tenth is above 10.")
        cli.import_quietly(".trials").sweep(config, names, trials)


if __name__ == "__main__":
    main()
