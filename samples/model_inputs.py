"""Turn a photo and a clip into model inputs, with no torch and no weights.

python samples/model_inputs.py [MODEL]
"""

import sys
from pathlib import Path

from mmproc import MultiModalProcessor

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
media = Path(__file__).parent / "media"
content = [
    {"type": "image", "image": media / "cat.jpg"},
    {"type": "video", "video": media / "clip.mp4"},
    {"type": "text", "text": "Is the cat in the video too?"},
]

inputs = MultiModalProcessor.from_pretrained(model)([{"role": "user", "content": content}])
print(f"{len(inputs)} tokens")
for item in inputs.items:
    print(f"{item.modality}: {item.num_tokens} tokens from uint8 pixels of shape {item.pixels.shape}")
for name, array in inputs.to_transformers(return_tensors="np").items():
    print(f"{name}: {array.dtype} {array.shape}")
