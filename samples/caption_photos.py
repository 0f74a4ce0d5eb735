"""Caption photos in a job that resumes if it is stopped. Needs the `torch` extra.

python samples/caption_photos.py [MODEL]
"""

import json
import sys
from pathlib import Path

from mmproc import GenerationConfig
from mmproc.batch import run_batch

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
photos = sorted((Path(__file__).parent / "media").glob("*.jpg"))
rows = ({"custom_id": path.name, "prompt": "Write a short caption.", "image": path} for path in photos)

config, options = GenerationConfig(max_new_tokens=32), {"do_image_splitting": False}
print(run_batch(model, rows, "captions.jsonl", config, mm_processor_kwargs=options))
for record in map(json.loads, Path("captions.jsonl").read_bytes().splitlines()):
    answer = record["error"] or record["response"]["body"]["choices"][0]["message"]["content"]
    print(f"{record['custom_id']}: {answer}")
