"""LoRA on SmolLM2-135M under `Trainer`, padded by batch."""

import torch
from common import finish, paragraphs, scaled
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
data = [tokenizer(text, truncation=True, max_length=128) for text, _ in paragraphs()[:400]]
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05))
arguments = TrainingArguments(
    "out", max_steps=scaled(36), per_device_train_batch_size=4, save_strategy="no", use_cpu=True
)
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
result = Trainer(model, arguments, train_dataset=data, data_collator=collator).train()
model.save_pretrained("saved")
finish(result.training_loss)
