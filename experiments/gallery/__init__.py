"""Eight problems, each stated and solved in one short file. `python experiments/draw_gallery.py` draws them."""
