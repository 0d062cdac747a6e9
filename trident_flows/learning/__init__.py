"""Fits and judges the models behind `trident train`. No launch imports this."""
