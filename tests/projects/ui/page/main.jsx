// A chat page of another origin. Its query has the server's URL, and a key or a component's name.

import { useStream } from "@langchain/langgraph-sdk/react";
import { LoadExternalComponent, experimental_loadShare } from "@langchain/langgraph-sdk/react-ui";
import { createRoot } from "react-dom/client";

experimental_loadShare("page-units", { unit: "°C" });
const query = Object.fromEntries(new URLSearchParams(location.search));

function Chat() {
  const stream = useStream({ apiUrl: query.url, apiKey: query.key, assistantId: "agent" });
  const cards = query.name ? [{ id: "", name: query.name, props: {} }] : (stream.values.ui ?? []);
  const ask = () => stream.submit({ messages: [{ type: "human", content: "Oslo" }] });
  return (
    <main aria-busy={stream.isLoading}>
      <button onClick={ask}>Ask</button>
      {cards.map((card) => (
        <LoadExternalComponent key={card.id} stream={stream} message={card} fallback={<i>No card</i>} />
      ))}
    </main>
  );
}

createRoot(document.getElementById("root")).render(<Chat />);
