"""Labelled grids and animations."""

from isofast.io.pictures import grid, save_animation, sheet, to_pil

__all__ = ["grid", "save_animation", "sheet", "to_pil"]
