"""How the contract suite in tests/families calls transformers for a family.

A module of this package lists them in `QUIRKS`, by the names of its `FAMILIES`. The defaults suit most.
"""

from dataclasses import dataclass, field

ODD_SIZES = ((1, 1), (13, 27), (42, 70), (333, 97), (5, 611), (1000, 5), (513, 512))


@dataclass(frozen=True)
class Quirks:
    makers: tuple | None = None
    """The folders of MMPROC_TEST_CHECKPOINTS that have the maker's configs. By default, the family's name."""
    hub: str | None = None
    """A repository with real files, to test on as well."""
    processor_class: str = "AutoProcessor"
    needs_lists: bool = False
    """Whether the template drops content that is a string."""
    end_of_turn: str | None = None
    """What ends an answer. By default, any one of the checkpoint's EOS tokens."""
    grid_gives_tokens: bool = True
    """Whether `mm_num_tokens` can tell an item's tokens from its grid."""
    position_axes: tuple = (0, 1, 2)
    """Which of the model's axes are the rows of `position_ids`."""

    image_kwargs: dict = field(default_factory=dict)
    """Given to transformers alone, with every image."""
    light: dict = field(default_factory=dict)
    """Options, for both sides, that keep images cheap under the maker's configs."""
    image_options: tuple = ()
    """Each is a dict of options that both sides take, to compare on several sizes."""
    odd_sizes: tuple = ODD_SIZES
    """Leave out those that transformers refuses."""

    video_kwargs: dict = field(default_factory=dict)
    """Given to transformers alone, with every video."""
    light_video: dict = field(default_factory=dict)
    """As `light`, for video."""
    default_sampling: dict = field(default_factory=dict)
    """What makes transformers choose the frames that we choose by default, from 9 frames at 4 fps."""
    samplings: tuple = ({"fps": 0.5}, {"fps": 2}, {"fps": 5}, {"num_frames": 17})
    """Ways to choose frames that both sides take. transformers gets None for the other of the two names."""
    keeps_fps: bool = False
    """Whether transformers reads `fps` and `num_frames` together, so that neither may be None."""
    mixes: bool = True
    """Whether transformers takes images and videos in one prompt."""


def pixel_budgets(*pairs):
    """`image_options` for a family whose `size` holds the fewest and the most pixels."""
    return tuple({"size": {"shortest_edge": least, "longest_edge": most}} for least, most in pairs)


BUDGETS = pixel_budgets((1_500, 9_000), (40_111, 58_700), (170_000, 290_000))
SMALL_FRAMES = pixel_budgets((5_000, 200_000))[0]
