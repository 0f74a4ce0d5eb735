"""Generation options: what a caller may ask for, and how it joins the checkpoint's defaults."""
