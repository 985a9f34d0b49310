"""The commands that give a verdict, each as its steps."""
