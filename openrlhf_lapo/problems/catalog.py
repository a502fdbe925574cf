"""The training sets and benchmarks that can be asked for by name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NamedSet:
    name: str
    hub_id: str
    split: str
    rows: int
    """How many rows a complete copy has."""
    config: str = "default"
    question_key: str = "problem"
    answer_key: str = "answer"

    @property
    def stem(self) -> str:
        """The name of a local copy, without its extension."""
        return self.name


_TRAINING_SETS = (
    NamedSet("deepscaler", "agentica-org/DeepScaleR-Preview-Dataset", "train", 40315),
    NamedSet("math_train", "DigitalLearningGmbH/MATH-lighteval", "train", 7500, answer_key="solution"),
)

BENCHMARKS = (
    NamedSet("math500", "HuggingFaceH4/MATH-500", "test", 500),
    NamedSet("aime24", "HuggingFaceH4/aime_2024", "train", 30),
    NamedSet("aime25", "yentinglin/aime_2025", "train", 30),
    NamedSet("amc23", "knoveleng/AMC-23", "train", 40),
    NamedSet(
        "olympiadbench",
        "Hothan/OlympiadBench",
        "train",
        675,
        config="OE_TO_maths_en_COMP",
        question_key="question",
        answer_key="final_answer",
    ),
)

CATALOG = {named.name: named for named in (*_TRAINING_SETS, *BENCHMARKS)}
