import { useStreamContext } from "@langchain/langgraph-sdk/react-ui";
import { unit } from "page-units";

export function Weather({ city, degrees }: { city: string; degrees?: number }) {
  const { submit } = useStreamContext();
  const next = () => submit({ messages: [{ type: "human", content: "Bergen" }] });
  return (
    <section className="rounded-xl bg-sky p-4 text-white">
      <h2>{`${city}: ${degrees} ${unit}`}</h2>
      <button onClick={next}>Next city</button>
    </section>
  );
}
