"""Models from the configs of transformers, peft and diffusers."""
