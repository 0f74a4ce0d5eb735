"""All of mmproc's calls to transformers' processor."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmproc.checkpoint.files import Checkpoint
from mmproc.checkpoint.tokenizer import BREAK, Tokenizer
from mmproc.errors import (
    CheckpointError,
    LimitError,
    MissingDependencyError,
    MMProcError,
    RequestError,
    located,
)
from mmproc.frames import Clip, Frames
from mmproc.inputs import Ints, Modality
from mmproc.media.audio.reader import DEFAULT_RATE
from mmproc.registry import ENCODINGS, other_type


def load_config_and_processor(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """transformers' config and processor, from the files that the checkpoint already has on this machine."""
    _check_model_type(checkpoint)
    for package in ("torch", "torchvision"):
        if find_spec(package) is None:
            raise MissingDependencyError(
                f"{checkpoint.name} is preprocessed by transformers, which needs {package}: "
                "pip install 'mmproc[torch]' torchvision"
            )
    from transformers import AutoConfig, AutoProcessor

    try:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        with _in_one_folder(checkpoint) as folder:
            processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except ImportError as error:
        raise MissingDependencyError(f"{checkpoint.name} needs another package: {error}") from error
    except Exception as error:  # transformers and tokenizers raise many kinds
        raise CheckpointError(
            f"transformers cannot load the processor of {checkpoint.name}: {error}{_advice(checkpoint)}"
        ) from error
    if config.is_encoder_decoder or not _markers(processor):
        raise CheckpointError(
            f"{checkpoint.name} is not a chat model with images or audio: transformers reads it with "
            f"{type(processor).__name__}, and it has no place for an image in a decoder's prompt"
            f"{_advice(checkpoint)}"
        )
    return config, processor


@contextmanager
def _in_one_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    """A fine-tune's files may lie in several folders, and transformers reads from one."""
    if len(checkpoint.folders) == 1:
        yield checkpoint.folder
        return
    names = {path.name for folder in checkpoint.folders for path in folder.iterdir()}
    with TemporaryDirectory() as links:
        for name in names:
            if checkpoint.path(name).is_file():
                Path(links, name).symlink_to(checkpoint.path(name))
        yield Path(links)


def _check_model_type(checkpoint: Checkpoint) -> None:
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

    model_type = checkpoint.model_type
    if model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        return
    cause = f"transformers {transformers.__version__} has no image-text-to-text model of the type"
    if advice := _advice(checkpoint):
        raise CheckpointError(f"{cause} {model_type!r}{advice}")
    known = ", ".join(ENCODINGS.model_types())
    raise CheckpointError(f"{cause}, and mmproc has no family for {model_type!r}; known types: {known}")


def _markers(processor: Any) -> dict[Modality, str]:
    """What the chat template writes for an item of each modality that the model takes."""
    return {
        modality: str(token)
        for modality in ("image", "video", "audio")
        if _media_processor(processor, modality) and (token := getattr(processor, f"{modality}_token", None))
    }


def _media_processor(processor: Any, modality: Modality) -> Any:
    own = getattr(processor, f"{modality}_processor", None)
    return getattr(processor, "feature_extractor", None) if own is None and modality == "audio" else own


def _advice(checkpoint: Checkpoint) -> str:
    """A sentence or two for a checkpoint that needs its maker's code, and else nothing."""
    conversion = other_type(checkpoint.model_type).conversion
    if conversion is None and "auto_map" not in checkpoint.config:
        return ""
    example = f"such as {conversion}" if conversion else "if there is one; its name often ends in -hf"
    return (
        f". {checkpoint.name} needs its maker's own code, and mmproc never runs remote code. "
        f"Use a conversion to transformers' layout, {example}"
    )


class EscapingTokenizer:
    """Takes the place of a processor's tokenizer, to which it passes all but a prompt that holds `BREAK`.

    The processor expands an item's marker and tokenises in one call, so this is the only place between them.
    """

    def __init__(self, original: Any, tokenizer: Tokenizer) -> None:
        self._original = original
        self._tokenizer = tokenizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __call__(self, text: str | list[str], **options: Any) -> Any:
        prompt = text if isinstance(text, str) else text[0]  # mmproc gives a processor one prompt at a time
        if BREAK not in prompt:
            return self._original(text, **options)
        from transformers import BatchEncoding

        ids = self._tokenizer.encode(prompt, framed=options.get("add_special_tokens", True))
        # A short text shows which other lists these options ask for, and each one's value for a plain token.
        sample = self._original("a", **{**options, "return_tensors": None})
        lists = {name: values[-1:] * len(ids) for name, values in sample.items()} | {"input_ids": ids}
        if isinstance(text, str):
            return BatchEncoding(lists, tensor_type=options.get("return_tensors"), prepend_batch_axis=True)
        batch = {name: [values] for name, values in lists.items()}
        return BatchEncoding(batch, tensor_type=options.get("return_tensors"))


Keywords = Mapping[Modality, Mapping[str, Any]]
"""The caller's options for transformers' image processor and its video processor."""

# These say in what form the media come and go, which is mmproc's to choose.
_RESERVED_OPTIONS = frozenset(
    ["return_tensors", "return_metadata", "video_metadata", "device", "data_format", "input_data_format"]
)
_NOT_FOR_THE_MODEL = ("video_metadata", "text_replacement_offsets", "labels")
_NEVER_CUT_SECONDS = 10  # processors that cut a sound do so at 30 s or later
_ENDING_SAMPLES = 1600


class Decoded(NamedTuple):
    """An image or a video, upright and in RGB, or a sound."""

    modality: Modality
    where: str
    pixels: NDArray[Any]
    """(frames, height, width, 3), where an image is one frame; or a sound's (samples,)."""
    clip: Clip | None = None
    """The whole video; None for an image."""
    frames: Frames | None = None
    """Which of the video's frames `pixels` holds."""


class Delegate:
    """transformers' processor for one checkpoint. Threads take turns at it, since some keep state."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._config, self._processor = load_config_and_processor(checkpoint)
        self._lock = threading.Lock()
        self.name = type(self._processor).__name__
        original = self._processor.tokenizer
        # A processor may add tokens to those of the checkpoint's files.
        self.tokenizer = Tokenizer(checkpoint, copy.deepcopy(getattr(original, "backend_tokenizer", None)))
        self._processor.tokenizer = EscapingTokenizer(original, self.tokenizer)
        self.markers = _markers(self._processor)
        if (
            getattr(self._config, "audio_config", True) is None
        ):  # its processor can hear, but the model cannot
            self.markers.pop("audio", None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Delegate, (self._checkpoint,)

    @property
    def context_length(self) -> int | None:
        """From transformers' config, which has defaults for what config.json leaves out."""
        return getattr(self._config.get_text_config(), "max_position_embeddings", None)

    @property
    def sampling_rate(self) -> int:
        return int(getattr(_media_processor(self._processor, "audio"), "sampling_rate", None) or DEFAULT_RATE)

    def placeholder_id(self, modality: Modality) -> int:
        """The token whose embedding the model replaces with an item's features."""
        token_id: int | None = getattr(self._config, f"{modality}_token_id", None)
        if token_id is None:
            token_id = self.tokenizer.token_id(self.markers[modality])
        if token_id is None and modality == "video":  # its frames are then written as images
            return self.placeholder_id("image")
        if token_id is None:
            raise CheckpointError(f"the tokenizer has no {modality} token {self.markers[modality]}")
        return token_id

    def option_names(self, modality: Modality) -> set[str]:
        """The options that transformers has for the modality. It would ignore any other."""
        own = getattr(self._processor, f"{modality}_processor").valid_kwargs
        shared = self._processor.valid_processor_kwargs.__annotations__[f"{modality}s_kwargs"]
        return {*own.__annotations__, *shared.__annotations__} - _RESERVED_OPTIONS

    @property
    def samples_by_default(self) -> bool:
        """Whether the video processor chooses among a file's frames when it is given no option."""
        return bool(self._processor.video_processor.do_sample_frames)

    def sample(self, clip: Clip, options: Mapping[str, Any]) -> Ints:
        """The steps of the clip that the video processor takes under these options."""
        sampler = self._processor.video_processor
        with self._calling():
            steps = sampler.sample_frames(metadata=_metadata(clip), **{**vars(sampler), **options})
        return np.asarray(steps, np.int64)

    def process(self, text: str, media: Sequence[Decoded], keywords: Keywords) -> dict[str, Any]:
        """What the processor returns for a prompt with a marker for each item, as a batch of one."""
        for item in media:
            if item.modality == "audio" and len(item.pixels) > _NEVER_CUT_SECONDS * self.sampling_rate:
                self._require_heard_to_its_end(item)
        arguments = _media_arguments(media, keywords)
        bos = self.tokenizer.named_tokens.get("bos_token")
        if bos and text.startswith(bos):
            arguments["add_special_tokens"] = False
        try:
            with self._calling():
                output = self._processor(text=[text], return_tensors="pt", **arguments)
        except RequestError:
            self._raise_for_item_at_fault(media, keywords)
            raise
        if (prompts := len(output["input_ids"])) != 1:
            raise CheckpointError(
                f"{self.name} makes {prompts} prompts of one, so it is not for a chat model"
            )
        return {name: value for name, value in output.items() if name not in _NOT_FOR_THE_MODEL}

    def _require_heard_to_its_end(self, sound: Decoded) -> None:
        """Some processors cut a long sound and say nothing. Then its last moment makes no difference."""
        other_ending = sound.pixels.copy()
        other_ending[-_ENDING_SAMPLES:] = np.sin(np.arange(_ENDING_SAMPLES) ** 2.0)
        with located(sound.where), self._calling():
            first, second = (
                self._processor(text=[self.markers["audio"]], audio=[samples], return_tensors="pt")
                for samples in (sound.pixels, other_ending)
            )
            if all(np.array_equal(first[name], second[name]) for name in first):
                raise LimitError(
                    f"transformers' {self.name} would drop the end of these "
                    f"{len(sound.pixels) / self.sampling_rate:g} s of audio; give it in shorter pieces, "
                    "with start_time and end_time, or in a job with --every"
                )

    def _raise_for_item_at_fault(self, media: Sequence[Decoded], keywords: Keywords) -> None:
        """transformers does not say which item it refused, so each is tried alone."""
        for item in media:
            if (modality := item.modality) == "audio":
                continue
            arguments = _media_arguments([item], keywords)
            with located(item.where), self._calling():
                media_processor = getattr(self._processor, f"{modality}_processor")
                media_processor(arguments[f"{modality}s"], **arguments[f"{modality}s_kwargs"])

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Hold the lock, and turn a failure into a refusal."""
        try:
            with self._lock:
                yield
        except MMProcError:
            raise
        except MemoryError:
            raise LimitError(f"there is not enough memory for transformers' {self.name}") from None
        except Exception as error:  # it checks little, so bad input fails in any way that Python can
            raise RequestError(
                f"transformers' {self.name} failed with {type(error).__name__}: {error}"
            ) from error


def _media_arguments(media: Sequence[Decoded], keywords: Keywords) -> dict[str, Any]:
    """The processor's arguments for these items, nested as a batch of one conversation."""
    arguments: dict[str, Any] = {}
    if images := [item for item in media if item.modality == "image"]:
        arguments["images"] = [[Image.fromarray(image.pixels[0]) for image in images]]
        arguments["images_kwargs"] = dict(keywords["image"])
    if videos := [item for item in media if item.modality == "video"]:
        # Channels go first, which transformers assumes where a shape could be read either way.
        arguments["videos"] = [[video.pixels.transpose(0, 3, 1, 2).copy() for video in videos]]
        metadata = [_sampled_metadata(video) for video in videos]
        arguments["videos_kwargs"] = {
            **keywords["video"],
            "do_sample_frames": False,
            "video_metadata": metadata,
        }
        arguments["return_metadata"] = True  # some processors read it back, to write each frame's time
    if sounds := [item.pixels.copy() for item in media if item.modality == "audio"]:
        arguments["audio"] = sounds
    return arguments


def _metadata(clip: Clip) -> Any:
    from transformers.video_utils import VideoMetadata

    return VideoMetadata(len(clip), clip.fps, duration=clip.duration)


def _sampled_metadata(video: Decoded) -> Any:
    """transformers takes a frame's time to be its index over the rate, so the indices follow the times."""
    assert video.clip is not None and video.frames is not None
    metadata = _metadata(video.clip)
    metadata.height, metadata.width = video.pixels.shape[1:3]
    metadata.frames_indices = [round(seconds * video.clip.fps) for seconds in video.frames.times]
    return metadata
