"""DistilBERT under `Trainer`: prose or code."""

import torch
from common import finish, paragraphs, scaled
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

NAME = "distilbert/distilbert-base-uncased"
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
data = [{**tokenizer(text, truncation=True, max_length=64), "label": label} for text, label in paragraphs()[:640]]
model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
arguments = TrainingArguments(
    "out", max_steps=scaled(40), per_device_train_batch_size=8, save_strategy="no", use_cpu=True
)
trainer = Trainer(model, arguments, train_dataset=data[:600], eval_dataset=data[600:], processing_class=tokenizer)
result = trainer.train()
trainer.evaluate()
trainer.save_model("saved")
finish(result.training_loss)
