"""A real model writes the words of real speech, from mmproc's features."""

import shutil
import subprocess

import pytest

from mmproc import MultiModalProcessor, load_audio
from tests.support.sounds import encoded

WORDS = "please open the window and turn off the light"


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="it needs espeak-ng")
def test_whisper_writes_the_words_of_a_stereo_mp3(tmp_path):
    """Qwen2.5-Omni's features are Whisper's, so with 80 bins they are what whisper-tiny reads."""
    from transformers import AutoTokenizer, WhisperForConditionalGeneration

    from tests.support.hearing import omni, question

    speaking = ["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", WORDS]
    speech = load_audio(subprocess.run(speaking, check=True, capture_output=True).stdout, 44_100)
    (tmp_path / "speech.mp3").write_bytes(encoded(speech, 44_100, "mp3", "libmp3lame", "stereo"))
    omni("qwen2_5_omni", tmp_path / "omni", bins=80)
    processor = MultiModalProcessor.from_pretrained(tmp_path / "omni")
    inputs = processor(question({"type": "audio", "audio": tmp_path / "speech.mp3"}))

    whisper = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    (tokens,) = whisper.generate(inputs.to_transformers()["input_features"], language="en", max_new_tokens=20)
    text = AutoTokenizer.from_pretrained("openai/whisper-tiny").decode(tokens, skip_special_tokens=True)
    assert text.lower().replace(",", "").strip(" .") == WORDS
