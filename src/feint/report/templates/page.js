for (const choice of document.querySelectorAll("select")) {
  choice.parentElement.hidden = false;
  choice.onchange = () => {
    for (const card of choice.closest("section").querySelectorAll("article")) {
      card.hidden = choice.value !== "" && !JSON.parse(card.dataset.tags).includes(choice.value);
    }
  };
}
