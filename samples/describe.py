"""Stream a description of a photo. Needs the `torch` extra.

python samples/describe.py [MODEL]
"""

import sys
from pathlib import Path

from mmproc import Engine, GenerationConfig

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
photo = Path(__file__).parent / "media" / "astronaut.jpg"

# Without tiles, SmolVLM sees one 512-pixel picture, which is quick on a CPU.
engine = Engine.from_pretrained(model, mm_processor_kwargs={"do_image_splitting": False})
content = [{"type": "image", "image": photo}, {"type": "text", "text": "Describe this photo."}]
for piece in engine.stream([{"role": "user", "content": content}], GenerationConfig(max_new_tokens=48)):
    print(piece, end="", flush=True)
print()
